package faults_test

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	h "github.com/pgslots/pgslots/internal/harness"
)

// A client takes these orders, one on each line of its input.
const (
	orderEase  = "ease"
	orderHurry = "hurry"
	orderRest  = "rest"
)

// pace is how soon a client makes its next call: at once, unless it is at ease.
type pace struct{ easy atomic.Bool }

func (p *pace) betweenCalls() {
	if p.easy.Load() {
		time.Sleep(rand.N(300 * time.Millisecond))
	}
}

// atEase has the clients pause between their calls during slow steps, such as copying a server. Otherwise they would take
// all the processor time that there is, and so make those steps slower still. The soak wants every admission that it can get.
func (w *world) atEase(steps func()) {
	if !soaking() {
		w.orderAll(orderEase)
		defer w.orderAll(orderHurry)
	}
	steps()
}

func (w *world) orderAll(order string) {
	w.pace.easy.Store(order == orderEase)
	for _, p := range w.clients {
		w.order(p, order)
	}
}

func (w *world) order(p *process, order string) {
	_, err := fmt.Fprintln(p.input, order)
	h.Check(w.t, err)
}
