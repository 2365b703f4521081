//go:build !windows

package cli

import "os"

// enableEscapes has nothing to do: only Windows makes escape sequences optional.
func enableEscapes(*os.File) bool { return true }
