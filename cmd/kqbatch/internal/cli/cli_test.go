package cli

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kqbatch/kqbatch"
)

// test/install runs the installed command on Apache Kafka and S3.

// newCluster has the topics "orders", with ten messages, and "dead".
func newCluster(t *testing.T) *kqbatch.Kafka {
	fake, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "orders", "dead"))
	require.NoError(t, err)
	t.Cleanup(fake.Close)
	t.Setenv("KQBATCH_BROKERS", fake.ListenAddrs()[0])
	k := kqbatch.NewKafka(kqbatch.KafkaConfig{Brokers: fake.ListenAddrs()})
	producer := k.NewProducer("orders")
	msgs := make([]kafka.Message, 10)
	for i := range msgs {
		msgs[i] = kafka.Message{Key: []byte("\xff"), Value: []byte("private\x1b[2J\u009b\u202e")}
	}
	require.NoError(t, errors.Join(producer.Send(t.Context(), msgs...), producer.Close()))
	return k
}

func command(t *testing.T, line string) (stdout, stderr string, code int) {
	var out, errs strings.Builder
	code = Run(t.Context(), strings.Fields(line), &out, &errs)
	return out.String(), errs.String(), code
}

func succeeds(t *testing.T, line string) string {
	stdout, stderr, code := command(t, line)
	require.Equal(t, exitOK, code, stderr)
	require.Empty(t, stderr)
	return stdout
}

var quiet = kqbatch.WithLogger(slog.New(slog.DiscardHandler))

func TestGroupShowsWhatHasFinishedBehindAStuckMessage(t *testing.T) {
	for name, tc := range map[string]struct {
		cfg      kqbatch.Config
		metadata string
	}{
		"SkipFinished": {kqbatch.Config{SkipFinished: true, CrashLimit: 3, DeadLetterTopic: "dead"}, "finished 4-9; crashes 1"},
		"Repeatable":   {kqbatch.Config{Repeatable: true}, "open 2-3; finished 4-5, 6-7, 8-9"},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := tc.cfg
			cfg.Topic, cfg.Group, cfg.Offset, cfg.Workers, cfg.ChunkSize, cfg.OrderedCommit, cfg.MinBytes = "orders", "g", "first", 1, 2, true, 1
			release := make(chan struct{})
			c := kqbatch.New(newCluster(t), cfg, kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
				if msgs[0].Offset == 2 {
					<-release
				}
				return nil
			}), quiet)
			require.NoError(t, c.Start(t.Context()))
			require.EventuallyWithT(t, func(collect *assert.CollectT) {
				stdout, stderr, _ := command(t, "group g")
				assert.Empty(collect, stderr)
				assert.Regexp(collect, `(?s)^g is Stable, with a lag of 8, of which 2 is pending.*\n1 +127\.0\.0\.1\S* +kqbatch .*\norders +0 +1 +2 +10 +8 +2 +`+tc.metadata, stdout)
			}, 30*time.Second, 50*time.Millisecond)
			var report groupReport
			require.NoError(t, json.Unmarshal([]byte(succeeds(t, "group g --json")), &report))
			assert.EqualValues(t, 2, report.Pending)
			assert.Equal(t, report.Members[0].ID, report.Partitions[0].Member)

			close(release)
			require.NoError(t, c.Stop(t.Context()))
			assert.Regexp(t, `^g is Empty, with a lag of 0,`, succeeds(t, "group g"))
		})
	}
}

func TestMetadataThatAMemberWouldIgnoreCountsForNothing(t *testing.T) {
	const stored = "kqbatch:1:AGQGFgB9AAzKVM8"
	assert.Equal(t, "finished 110-2109", decodeMetadata(kadm.Offset{Topic: "orders", Partition: 7, At: 100, Metadata: stored}).String())
	for _, commit := range []kadm.Offset{{Topic: "orders", Partition: 7, At: 99, Metadata: stored}, {Topic: "orders", At: 100, Metadata: stored}, {Metadata: "theirs"}} {
		assert.Regexp(t, "^not read: ", decodeMetadata(commit).String())
	}
}

func TestDeadShowsValuesOnlyWhenAskedAndNoControlCharacter(t *testing.T) {
	cfg := kqbatch.Config{Topic: "orders", Group: "g", StopAtEnd: true, DeadLetterTopic: "dead", Workers: 1, MinBytes: 1}
	require.NoError(t, kqbatch.New(newCluster(t), cfg, kqbatch.ProcessorFunc(func(_ context.Context, msgs []kafka.Message) error {
		var failed kqbatch.BatchError
		failed.Add(msgs[1], errors.New("no\tuser\n17"))
		failed.Add(msgs[2], errors.New("no\tuser\n42"))
		failed.Add(msgs[5], errors.New("too long\a"))
		return failed.Err()
	}), quiet).Run(t.Context()))

	for line, want := range map[string]string{
		"dead dead":                  `^FAILED .*ERROR\n\S+Z +g +orders +0 +1 +1 +no\\tuser\\n17\n.*\n.* 5 +1 +too long\\a\n$`,
		"dead dead --json":           `^(\{"failed_at":.*"group":"g","topic":"orders",.*\}\n){3}$`,
		"dead dead --summary":        `^COUNT .*\n2 .* no\\tuser\\n#\n1 .* too long\\a\n$`,
		"dead dead --summary --json": `^\{"count":2,.*\n\{"count":1,.*\n$`,
		"dead dead --group other":    `^FAILED .*\n$`,
		"dead orders --summary":      `\n10 .*the record is no dead letter`,
		"dead dead --values":         `\\xff +private\\x1b\[2J\\u009b\\u202e\n`,
		"dead dead --values --json":  `"key":null,"key_base64":"/w==","value":"private\\u001b\[2J\\u009b\\u202e"`,
	} {
		stdout := succeeds(t, line)
		assert.Regexp(t, want, stdout, line)
		assert.NotRegexp(t, `[^\n -~]`, stdout, line)
		assert.Equal(t, strings.Contains(line, "--values"), strings.Contains(stdout, "private"), line)
	}
}

func TestArchiveCopiesToAFolderOnce(t *testing.T) {
	newCluster(t)
	dir := t.TempDir()
	line := "archive orders --to-end --group a --format jsonl --set chunk_size=4 --set min_bytes=1 --to " + dir
	assert.Equal(t, "Archived 10 messages in 3 files.\n", succeeds(t, line))
	assert.JSONEq(t, `{"messages": 0, "batches": 0}`, succeeds(t, line+" --json"))
	files, err := filepath.Glob(dir + "/orders/dt=*/hour=*/*")
	require.NoError(t, err)
	assert.Len(t, files, 3)

	for change, want := range map[string]string{"--group b": "written again", "--to " + t.TempDir(): "left out", "--format parquet": "Use --format jsonl"} {
		_, stderr, code := command(t, line+" "+change)
		assert.Equal(t, exitUsage, code)
		assert.Contains(t, stderr, want)
	}
	assert.Contains(t, succeeds(t, line+" --group b --force"), "Archived 10 messages")
}

func TestEachFailureIsOneLineAndHasItsExitCode(t *testing.T) {
	blocked := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(blocked, "orders"), nil, 0o600))
	const archive = "archive --to-end --group a "
	for line, want := range map[string]struct {
		code int
		text string
	}{
		"grup g":                                          {exitUsage, `did you mean "group"`},
		"group g -b kafka://localhost":                    {exitUsage, "--brokers: .*not a URL"},
		"group g -b 127.0.0.1:1":                          {exitFailed, "cannot connect to 127.0.0.1:1: .*refused"},
		"group g":                                         {exitNotFound, `"g" has no member and no commit`},
		"dead missing":                                    {exitNotFound, `"missing" does not exist`},
		archive + "missing --to " + blocked:               {exitNotFound, `"missing" does not exist`},
		archive + "orders --to /missing/folder":           {exitUsage, "cannot open the bucket /missing/folder: .*no such file"},
		archive + "orders --to " + blocked:                {exitFailed, "cannot write to the bucket .*not a directory"},
		archive + "orders --to x://u:hunter2@b?s=hunter2": {exitUsage, `bucket x://b: .*no driver`},
		archive + "orders --to . --set chunksiz=1":        {exitUsage, "the nearest is ChunkSize"},
		archive + "orders --to . --set topics=dead":       {exitUsage, "cannot choose the topics"},
		archive + "orders --to . --set repeatable=":       {exitUsage, "cannot turn Repeatable off"},
	} {
		t.Run(line, func(t *testing.T) {
			newCluster(t)
			stdout, stderr, code := command(t, line)
			assert.Equal(t, want.code, code)
			assert.Regexp(t, "^kqbatch: .*"+want.text+".*\n$", stderr)
			assert.NotContains(t, stderr, "hunter2")
			assert.Empty(t, stdout)
		})
	}
}

func TestThePathOfABucketIsItsPrefix(t *testing.T) {
	address, err := bucketURL("s3://lake/kafka/raw?region=eu-west-1")
	require.NoError(t, err)
	assert.Equal(t, "s3://lake?prefix=kafka%2Fraw%2F&region=eu-west-1", address)
}

func TestTheBarCountsFromTheFirstOffsetToTheGoal(t *testing.T) {
	at := func(offset int64) kadm.ListedOffsets {
		return kadm.ListedOffsets{"t": {0: {Topic: "t", Offset: offset}}}
	}
	commit := func(offset int64) kadm.OffsetResponses {
		return kadm.OffsetResponses{"t": {0: {Offset: kadm.Offset{Topic: "t", At: offset}}}}
	}
	assert.Contains(t, newGoal(at(0), at(400), commit(500)).bar(nil), "0 of 400", "a commit past the end is read from the start")
	g := newGoal(at(0), at(400), commit(100))
	assert.Equal(t, "[##########                    ]  33%  100 of 300", g.bar([]kqbatch.PartitionStats{{Topic: "t", Committed: 200}}))
}
