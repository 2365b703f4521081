package lab

import "time"

// These are the deadlines of every suite. They are sized for an emulated
// processor on a busy machine, because a test that passes never waits for them.
const (
	// WaitTimeout bounds a wait for something that should happen.
	WaitTimeout = 3 * time.Minute
	// StartTimeout bounds the start of an API server and its replicas, or of thousands of agents.
	StartTimeout = 10 * time.Minute
	// AnswerTimeout bounds one probe or call that should be answered, and that
	// the test does not repeat.
	AnswerTimeout = time.Minute
)
