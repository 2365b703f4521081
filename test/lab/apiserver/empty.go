package apiserver

import (
	"context"
	"os"
)

// Empty restarts both programs with no data, which makes a new cluster at the same address.
func (s *Server) Empty(ctx context.Context) error {
	dir, err := os.MkdirTemp(s.Host.Dir, "empty")
	if err != nil {
		return err
	}
	return s.Restore(ctx, Backup{dir})
}
