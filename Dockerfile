FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION
RUN CGO_ENABLED=0 go build -ldflags "-X main.version=$VERSION" -o /out/pgslots ./cmd/pgslots && /out/pgslots migrate --print > /out/pgslots.sql

# PostgreSQL that installs pgslots when it creates its database, with the command line beside it.
FROM postgres:18 AS postgres
COPY --from=build /out/pgslots /usr/local/bin/
COPY --from=build /out/pgslots.sql /docker-entrypoint-initdb.d/

# The last stage is the default target.
FROM scratch AS pgslots
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/pgslots /
USER 65534
ENTRYPOINT ["/pgslots"]
