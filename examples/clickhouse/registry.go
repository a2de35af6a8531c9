package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/avro"

	"github.com/kqbatch/kqbatch"
)

var (
	readerSchema = avro.MustParse(`{"type": "record", "name": "Event", "fields": [{"name": "id", "type": "long"}, {"name": "user", "type": "string"}]}`)
	errNotAvro   = kqbatch.Permanent(errors.New("the value is no Avro event"))
)

// schemaNotFound is the registry's error code for an id that it does not have. Any other 404 may be a wrong URL.
const schemaNotFound = 40403

// A registry reads schemas from Confluent's API, and keeps them.
type registry struct {
	url     string
	schemas sync.Map // a lookup for each id
}

// A lookup is a schema, or why its messages are refused. A refusal lasts for a minute: it would cost a request for each message.
type lookup struct {
	schema  *avro.Schema
	refusal error
	at      time.Time
}

// decode reads Confluent's wire format: a zero, the schema's id in four bytes, and the record. Only what
// the message itself has caused is Permanent, so an outage of the registry makes no dead letter.
func (r *registry) decode(ctx context.Context, m kafka.Message) (e event, err error) {
	if len(m.Value) < 5 || m.Value[0] != 0 {
		return e, errNotAvro
	}
	schema, err := r.schema(ctx, binary.BigEndian.Uint32(m.Value[1:]))
	if err != nil {
		return e, err
	}
	if _, err := schema.Decode(m.Value[5:], &e); err != nil {
		return e, errNotAvro
	}
	return e, nil
}

func (r *registry) schema(ctx context.Context, id uint32) (*avro.Schema, error) {
	known, _ := r.schemas.Load(id)
	if l, ok := known.(lookup); ok && (l.refusal == nil || time.Since(l.at) < time.Minute) {
		return l.schema, l.refusal
	}
	schema, err := r.resolve(ctx, id)
	if err == nil || kqbatch.IsPermanent(err) {
		r.schemas.Store(id, lookup{schema, err, time.Now()})
	}
	return schema, err
}

func (r *registry) resolve(ctx context.Context, id uint32) (*avro.Schema, error) {
	text, err := r.fetch(ctx, id)
	if err != nil {
		return nil, err
	}
	schema, err := avro.Parse(text)
	if err == nil {
		schema, err = avro.Resolve(schema, readerSchema)
	}
	if err != nil {
		return nil, kqbatch.Permanent(fmt.Errorf("schema %d is not that of an event: %w", id, err))
	}
	return schema, nil
}

func (r *registry) fetch(ctx context.Context, id uint32) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("%s/schemas/ids/%d", strings.TrimSuffix(r.url, "/"), id), nil)
	if err != nil {
		return "", kqbatch.Fatal(errors.New("APP_REGISTRY wants a URL such as http://localhost:8081"))
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	var answer struct {
		Schema    string `json:"schema"`
		ErrorCode int    `json:"error_code"`
	}
	err = json.NewDecoder(io.LimitReader(response.Body, 16<<20)).Decode(&answer)
	switch {
	case answer.ErrorCode == schemaNotFound:
		return "", kqbatch.Permanent(fmt.Errorf("the registry has no schema %d", id))
	case err != nil || answer.Schema == "":
		return "", fmt.Errorf("the registry answered %d, with no schema", response.StatusCode)
	}
	return answer.Schema, nil
}
