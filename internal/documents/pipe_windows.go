package documents

import "os"

// awaitWriter has nothing to wait for, since a Windows pipe cannot be opened before its writer has made it.
func awaitWriter(*os.File) error { return nil }
