// Package tracing shows each wait for a slot as an OpenTelemetry span, beneath the caller's.
//
//	opts := pgslots.Options{OnWait: tracing.OnWait(otel.GetTracerProvider()), NameQueue: true}
package tracing

import (
	"context"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgslots/pgslots/pgslots"
)

// OnWait returns a function that fits the OnWait of pgslots.Options and of load.Options. Its spans are called
// pgslots.wait, and have the attributes pgslots.queue, pgslots.key, pgslots.weight and pgslots.outcome.
func OnWait(provider trace.TracerProvider) func(context.Context, pgslots.Wait) {
	tracer := provider.Tracer("github.com/pgslots/pgslots/pgslots/tracing")
	return func(ctx context.Context, wait pgslots.Wait) {
		ended := time.Now()
		_, span := tracer.Start(ctx, "pgslots.wait", trace.WithTimestamp(ended.Add(-wait.Duration)), trace.WithAttributes(
			attribute.String("pgslots.queue", wait.Queue), attribute.String("pgslots.key", strings.ToValidUTF8(wait.Key, "\uFFFD")),
			attribute.Int("pgslots.weight", wait.Weight), attribute.String("pgslots.outcome", string(wait.Outcome))))
		// A try that finds no slot has done what it was asked to.
		if wait.Err != nil && wait.Outcome != pgslots.OutcomeBusy {
			span.SetStatus(codes.Error, wait.Err.Error())
		}
		span.End(trace.WithTimestamp(ended))
	}
}
