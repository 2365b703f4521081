package main

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"reflect"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/internal/documents"
	"github.com/switchyard-proxy/switchyard/internal/pause"
)

// maxFileSize is the most that a ConfigMap holds. A usual file has 2 kB.
const maxFileSize documents.MiB = 1

var errFileChanged = errors.New("the configuration file has changed; exiting to be restarted, with the rules left in place")

// source is the configuration file, as it was read.
type source struct {
	content []byte
	// piped says that it came through a pipe, and so cannot be read again.
	piped bool
	err   error
}

// readFileOrPipe reads --config, if that was given.
func (o *options) readFileOrPipe(ctx context.Context) source {
	switch {
	case o.configFile == "":
		return source{}
	case documents.IsPipe(o.configFile):
		content, err := documents.ReadPipe(ctx, o.configFile, maxFileSize)
		return source{content: content, piped: true, err: err}
	}
	return o.readFile()
}

func (o *options) readFile() source {
	file, err := documents.Open(o.configFile)
	if err != nil {
		return source{err: err}
	}
	defer file.Close()
	content, err := documents.ReadAll(file, maxFileSize)
	return source{content: content, err: err}
}

// awaitNewFile returns errFileChanged once the file says something else that is
// valid. It polls, because a ConfigMap is updated by swapping a link further up.
func (o *options) awaitNewFile(ctx context.Context, seen source, current settings, log *zap.Logger) error {
	for pause.For(ctx, time.Second) {
		file := o.readFile()
		if errors.Is(file.err, fs.ErrNotExist) || ((file.err == nil) == (seen.err == nil) && bytes.Equal(file.content, seen.content)) {
			continue
		}
		seen = file
		// Restarting into a broken file would stop every node from following changes.
		if next, err := o.resolve(file); err != nil {
			log.Error("The configuration file has changed and is not valid; carrying on with the old one", zap.Error(err))
		} else if !reflect.DeepEqual(next.proxy, current.proxy) {
			return errFileChanged
		}
	}
	return nil
}
