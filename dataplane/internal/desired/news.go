package desired

import (
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// News is what has happened in the kernel since the last report, for the replicas' history.
type News struct {
	// Writes are those of the current stream, the oldest first.
	Writes  []Write
	Repairs []string
}

// Write says when every family had a revision in the kernel.
type Write struct {
	Revision uint64
	At       time.Time
}

// addWrite makes room by leaving out every other write, whose revisions then seem to have come with the next.
func (n *News) addWrite(revision uint64) {
	if len(n.Writes) == state.MaxNews {
		for i := range state.MaxNews / 2 {
			n.Writes[i] = n.Writes[2*i+1]
		}
		n.Writes = n.Writes[:state.MaxNews/2]
	}
	n.Writes = append(n.Writes, Write{revision, time.Now()})
}

// NoteRepair records that something else has changed the rules.
func (q *Queue) NoteRepair(what string) {
	q.state.mu.Lock()
	defer q.state.mu.Unlock()
	if news := &q.state.news; len(news.Repairs) < state.MaxNews {
		news.Repairs = append(news.Repairs, state.ReportText(q.progress.Family.String()+": "+what))
	}
}

// TakeNews returns each piece of news once.
func (s *State) TakeNews() (news News) {
	s.mu.Lock()
	defer s.mu.Unlock()
	news, s.news = s.news, News{}
	return news
}
