package page

import (
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestMetricsAreOpenOnlyToThisMachine(t *testing.T) {
	guarded := newAccess("").guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	for peer, want := range map[string]int{"127.0.0.1:4711": 200, "[::1]:4711": 200, "192.0.2.1:4711": 401} {
		request, response := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "http://localhost:9774/metrics", nil), httptest.NewRecorder()
		request.RemoteAddr = peer
		if guarded.ServeHTTP(response, request); response.Code != want {
			t.Errorf("from %s: got status %d, want %d", peer, response.Code, want)
		}
	}
}
