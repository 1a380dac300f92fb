version: "2"
run:
  build-tags: [plpgsqlcheck, clients]
linters:
  enable: [bodyclose, copyloopvar, errorlint, gocritic, gosec, misspell, nilerr, noctx, nolintlint, revive, rowserrcheck, unconvert, unparam]
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      # Tests run programs, read their own files and use seeded randomness on purpose.
      - path: (_test\.go|internal/harness/)
        linters: [gosec]
formatters:
  enable: [gofmt]
