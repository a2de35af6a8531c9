package kqbatch

import (
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
)

// LoadEnv calls Set for each variable that begins with prefix: with "APP" or "APP_", APP_MAX_RETRY sets
// MaxRetry. It ignores a variable that is empty or names no field, such as those of KafkaConfig.LoadEnv. But it refuses
// one that looks meant for a field, such as APP_WORKER or APP_GROUP_ID, unless that field has its value
// already. The error names every bad variable, and then nothing is changed.
func (c *Config) LoadEnv(prefix string) error {
	found, err := variables(prefix)
	if err != nil {
		return err
	}
	var (
		loaded = *c
		others []variable
		errs   []error
	)
	for _, v := range found {
		if !isSetting(v.setting) {
			others = append(others, v)
		} else if err := loaded.Set(v.setting, v.value); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", v.name, err))
		}
	}
	for _, v := range others {
		if meant, ok := meaning(v.setting); ok && !loaded.has(meant.field, unwrap(v.value)+meant.unit) {
			errs = append(errs, fmt.Errorf("%s: %w", v.name, loaded.Set(v.setting, v.value)))
		}
	}
	if errs == nil {
		*c = loaded
	}
	return errors.Join(errs...)
}

// A variable of the environment has a name, whose part after the prefix is its setting.
type variable struct{ name, setting, value string }

func variables(prefix string) (found []variable, err error) {
	prefix = strings.ToUpper(strings.TrimRight(strings.TrimSpace(prefix), "_"))
	if prefix == "" {
		return nil, errors.New(`kqbatch: LoadEnv has no prefix; want one such as "APP"`)
	}
	for _, entry := range slices.Sorted(slices.Values(os.Environ())) {
		name, value, _ := strings.Cut(entry, "=")
		name = strings.Trim(name, " \t\ufeff") // as a file that no shell reads can leave it
		setting, ours := strings.CutPrefix(strings.ToUpper(name), prefix+"_")
		if ours && unwrap(value) != "" {
			found = append(found, variable{name, setting, value})
		}
	}
	return found, nil
}

func isSetting(name string) bool {
	_, distance := nearest(name, fieldNames())
	return distance == 0 || isolationNames[bare(name)] != nil
}

// has reports whether setting a field to value would change nothing.
func (c Config) has(field, value string) bool {
	changed := c
	return changed.Set(field, value) == nil && reflect.DeepEqual(changed.resolved(), c.resolved())
}

// A guess is the field that a wrong name stands for, and the unit that the name gives its value.
type guess struct{ field, unit string }

// otherNames has what other clients, and habit, call our fields.
var otherNames = map[string]string{
	"groupid": "Group", "groupname": "Group", "topicname": "Topic", "topicnames": "Topics",
	"topicregex": "TopicPattern", "topicsregex": "TopicPattern", "groupinstanceid": "InstanceID",
	"autooffsetreset": "Offset", "offsetreset": "Offset", "startoffset": "Offset", "initialoffset": "Offset",
	"retries": "MaxRetry", "retry": "MaxRetry", "retrycount": "MaxRetry", "maxattempts": "MaxRetry", "retrybackoff": "RetryInterval",
	"batchsize": "ChunkSize", "maxpollrecords": "ChunkSize", "fetchminbytes": "MinBytes", "fetchmaxbytes": "MaxBytes",
	"dlq": "DeadLetterTopic", "dlqtopic": "DeadLetterTopic", "deadletterqueue": "DeadLetterTopic", "deadletter": "DeadLetterTopic",
}

// unitSuffixes has the units that people put in the name of a time.
var unitSuffixes = [][2]string{
	{"milliseconds", "ms"}, {"millis", "ms"}, {"ms", "ms"}, {"seconds", "s"}, {"secs", "s"}, {"sec", "s"}, {"minutes", "m"},
}

// meaning returns the field that a name which is no setting looks meant for.
func meaning(name string) (guess, bool) {
	stem := strings.TrimPrefix(strings.TrimPrefix(bare(name), "kafka"), "consumer")
	unit := ""
	if isolationNames[stem] != nil {
		return guess{field: stem}, true
	}
	for _, suffix := range unitSuffixes {
		if rest, ok := strings.CutSuffix(stem, suffix[0]); ok {
			stem = rest
			unit = suffix[1]
			break
		}
	}
	if field, ok := otherNames[stem]; ok {
		return guess{field, unit}, true
	}
	// A long name may be two edits off, and a plural is near its singular.
	field, distance := nearest(strings.Replace(stem, "ies", "y", 1), fieldNames())
	return guess{field, unit}, distance <= min(1+len(field)/9, 2)
}
