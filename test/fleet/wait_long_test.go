//go:build integration && long

package fleet

import "testing"

func TestWaitNeverReturnsEarlyIn200Rounds(t *testing.T) { testRoundsOfWaiting(t, 200) }
