package tracing_test

import (
	"context"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/pgslots/pgslots/pgslots"
	"github.com/pgslots/pgslots/pgslots/tracing"
)

func ExampleOnWait() {
	spans := tracetest.NewSpanRecorder()
	provider := trace.NewTracerProvider(trace.WithSpanProcessor(spans))
	opts := pgslots.Options{OnWait: tracing.OnWait(provider)}

	// pgslots.Begin makes this call as a wait ends.
	ctx, request := provider.Tracer("shop").Start(context.Background(), "GET /report")
	opts.OnWait(ctx, pgslots.Wait{Queue: "reports", Key: "acme", Weight: 1, Duration: time.Second, Outcome: pgslots.OutcomeTimeout, Err: pgslots.ErrTimeout})

	wait := spans.Ended()[0]
	fmt.Println(wait.Name(), wait.EndTime().Sub(wait.StartTime()), wait.Status().Code, wait.Parent().Equal(request.SpanContext()))
	for _, attribute := range wait.Attributes() {
		fmt.Println(attribute.Key, attribute.Value.AsInterface())
	}
	// Output:
	// pgslots.wait 1s Error true
	// pgslots.queue reports
	// pgslots.key acme
	// pgslots.weight 1
	// pgslots.outcome timeout
}
