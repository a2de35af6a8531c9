// Package logging adapts zap, logrus and zerolog to kqbatch.Logger. Copy the one
// that you need. A *slog.Logger needs no adapter.
//
//nolint:revive // the methods are kqbatch.Logger's
package logging

import (
	"fmt"

	"github.com/rs/zerolog"
	"github.com/sirupsen/logrus"
	"go.uber.org/zap"
)

// Zap is used as kqbatch.WithLogger(Zap{logger.Sugar()}).
type Zap struct{ L *zap.SugaredLogger }

func (z Zap) Debug(msg string, args ...any) { z.L.Debugw(msg, args...) }
func (z Zap) Info(msg string, args ...any)  { z.L.Infow(msg, args...) }
func (z Zap) Warn(msg string, args ...any)  { z.L.Warnw(msg, args...) }
func (z Zap) Error(msg string, args ...any) { z.L.Errorw(msg, args...) }

// Zerolog is used as kqbatch.WithLogger(Zerolog{&logger}).
type Zerolog struct{ L *zerolog.Logger }

func (z Zerolog) Debug(msg string, args ...any) { z.L.Debug().Fields(args).Msg(msg) }
func (z Zerolog) Info(msg string, args ...any)  { z.L.Info().Fields(args).Msg(msg) }
func (z Zerolog) Warn(msg string, args ...any)  { z.L.Warn().Fields(args).Msg(msg) }
func (z Zerolog) Error(msg string, args ...any) { z.L.Error().Fields(args).Msg(msg) }

// Logrus is used as kqbatch.WithLogger(Logrus{logger}).
type Logrus struct{ L logrus.FieldLogger }

func (l Logrus) Debug(msg string, args ...any) { l.with(args).Debug(msg) }
func (l Logrus) Info(msg string, args ...any)  { l.with(args).Info(msg) }
func (l Logrus) Warn(msg string, args ...any)  { l.with(args).Warn(msg) }
func (l Logrus) Error(msg string, args ...any) { l.with(args).Error(msg) }

func (l Logrus) with(args []any) *logrus.Entry {
	fields := logrus.Fields{}
	for i := 0; i+1 < len(args); i += 2 {
		fields[fmt.Sprint(args[i])] = args[i+1]
	}
	return l.L.WithFields(fields)
}
