// Package cli is the command kqbatch, apart from the drivers of the clouds' object stores.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/alecthomas/kong"
)

// The exit codes.
const (
	exitOK          = 0
	exitFailed      = 1
	exitUsage       = 2
	exitNotFound    = 3
	exitInterrupted = 130
)

const description = `Inspects consumer groups and dead letters, and archives topics exactly once.

The brokers, TLS and the login can be set by variables too, such as KQBATCH_BROKERS. A password comes from KQBATCH_PASSWORD or --password-file.

The exit code is 0 for success, 1 if Kafka or the bucket fails, 2 for a bad flag or setting, 3 for a group or topic that does not exist, and 130 if a signal cuts the work short.`

type arguments struct {
	Connection connectionFlags `embed:"" group:"Connection"`
	JSON       bool            `help:"Print JSON instead of a table."`

	Group   groupCommand   `cmd:"" help:"Show a group's members, commits and lag."`
	Dead    deadCommand    `cmd:"" help:"List a dead-letter topic, or sum it up by error."`
	Archive archiveCommand `cmd:"" help:"Copy topics to a bucket, exactly once."`
}

// An exitError has an exit code of its own.
type exitError struct {
	error
	code int
}

func usage(err error) error { return exitError{err, exitUsage} }

func notFound(format string, args ...any) error {
	return exitError{fmt.Errorf(format, args...), exitNotFound}
}

// Run returns the exit code. It writes a failure to stderr as one line.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	err := run(ctx, args, stdout, stderr)
	if err == nil {
		return exitOK
	}
	causes := strings.ReplaceAll(strings.ReplaceAll(err.Error(), "kqbatch: ", ""), "\n", "; ")
	fmt.Fprintln(stderr, "kqbatch:", escape(causes))
	if known, ok := errors.AsType[exitError](err); ok {
		return known.code
	}
	if ctx.Err() != nil {
		return exitInterrupted
	}
	return exitFailed
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	var parsed arguments
	parser := kong.Must(&parsed, kong.Name("kqbatch"), kong.Description(description), kong.Writers(stdout, stderr))
	command, err := parser.Parse(args)
	if err != nil {
		return usage(fmt.Errorf("%w; see --help", err))
	}
	c, err := parsed.Connection.open(ctx)
	if err != nil {
		return err
	}
	defer c.client.Close()
	command.BindTo(ctx, (*context.Context)(nil))
	return command.Run(c, &output{stdout: stdout, stderr: stderr, json: parsed.JSON})
}
