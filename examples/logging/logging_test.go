package logging

import (
	"bytes"
	"encoding/json"
	"io"
	"testing"

	"github.com/rs/zerolog"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/kqbatch/kqbatch"
)

func TestFieldsStayFields(t *testing.T) {
	for name, adapter := range map[string]func(io.Writer) kqbatch.Logger{
		"zap": func(w io.Writer) kqbatch.Logger {
			return Zap{zap.New(zapcore.NewCore(zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig()), zapcore.AddSync(w), zap.InfoLevel)).Sugar()}
		},
		"zerolog": func(w io.Writer) kqbatch.Logger { return Zerolog{new(zerolog.New(w))} },
		"logrus": func(w io.Writer) kqbatch.Logger {
			return Logrus{&logrus.Logger{Out: w, Formatter: &logrus.JSONFormatter{}, Level: logrus.InfoLevel}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			var out bytes.Buffer
			require.Error(t, kqbatch.New(nil, kqbatch.Config{Group: "billing"}, nil, kqbatch.WithLogger(adapter(&out))).Start(t.Context()))
			var line struct{ Level, Group, Error string }
			require.NoError(t, json.Unmarshal(out.Bytes(), &line))
			assert.Equal(t, "error", line.Level)
			assert.Equal(t, "billing", line.Group)
			assert.Contains(t, line.Error, "Topic is empty")
		})
	}
}
