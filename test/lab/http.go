package lab

import (
	"context"
	"fmt"
	"io"
	"net/http"
)

// Response is an HTTP response that has been read to its end.
type Response struct {
	Status int
	Header http.Header
	Body   string
}

// Request sends an empty HTTP request from the host, over a new connection. The
// URL must hold a literal IP.
func (h *Host) Request(ctx context.Context, method, url string) (Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, nil)
	if err != nil {
		return Response{}, err
	}
	client := http.Client{Transport: &http.Transport{DialContext: h.Net.Dial, DisableKeepAlives: true}, Timeout: connectionTimeout}
	response, err := client.Do(request)
	if err != nil {
		return Response{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return Response{Status: response.StatusCode, Header: response.Header, Body: string(body)}, err
}

// GetOK returns the body at a URL, or an error unless the status is 200.
func (h *Host) GetOK(ctx context.Context, url string) (string, error) {
	response, err := h.Request(ctx, http.MethodGet, url)
	if err == nil && response.Status != http.StatusOK {
		err = fmt.Errorf("GET %s: status %d: %s", url, response.Status, response.Body)
	}
	return response.Body, err
}
