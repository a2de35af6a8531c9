LINT := go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
FUZZTIME ?= 5m
SCHEDULES ?= 10000
KAFKA ?= 4.4.0
# The slow tests that choose their protocol themselves, or do not depend on it.
OWN_PROTOCOL := ChangesItsProtocol|SharedWithOtherClients|RollsFromTheLastRelease|CoordinatorsLimits|UncleanElection|Decoding|OutageOfTheSink

.PHONY: test test-kafka test-protocols lint controls soak fuzz chaos exactly-once cost bench

# Every module, on an embedded broker. The root must also build alone, as its users get it.
# The simulated sinks of internal/flow have no goroutines, so the race detector would only slow them.
# The command's main package only adds the clouds' SDKs, which take minutes to compile; test-kafka runs it.
# Tests on a fake clock are left out of race builds: see test/sim/doc.go.
test:
	go test -race -count=1 -vet=off -p 3 -skip TestSchedules ./test $$(go list work | grep -v -e internal/flow -e 'cmd/kqbatch$$')
	go test -count=1 -vet=off -skip TestSchedules ./internal/flow ./kqtest ./test/sim
	go test -count=1 -vet=off ./internal/core ./test/sim -run TestSchedules -rapid.seed=1 -rapid.checks=100
	GOWORK=off go vet ./...

# The black-box suite and the examples, on Apache Kafka or on KQBATCH_BROKERS.
test-kafka:
	KQBATCH_KAFKA_VERSION=$(KAFKA) go run ./test/cmd/withkafka go test -race -count=1 -p 1 ./test ./test/exactlyonce ./test/clickhouse ./test/install ./test/page ./examples/... ./kqotel

test-protocols:
	for protocol in cooperative server-side; do \
		export KQBATCH_REBALANCE=$$protocol; \
		go test -race -count=1 ./test && \
		go run ./test/cmd/withkafka go test -count=1 ./test -skip '$(OWN_PROTOCOL)' || exit; \
	done

lint:
	go vet work
	$(LINT) run $$(go list -m -f '{{.Dir}}/...')

controls:
	KQBATCH_CONTROLS=1 go test -count=1 -v ./test/controls

# Near the timeout, rapid stops early and passes. With -v it says how many schedules it ran.
soak:
	go test -count=1 -timeout 2h ./internal/core -run TestSchedules -v -rapid.checks=$(SCHEDULES)0 $(ARGS)
	go test -count=1 -timeout 2h ./test/sim -run TestSchedules -v -rapid.checks=$(SCHEDULES) $(ARGS)

fuzz:
	go test ./internal/group -run '^$$' -fuzz FuzzAssignment -fuzztime $(FUZZTIME) -fuzzminimizetime 100x
	go test ./internal/record -run '^$$' -fuzz FuzzBatches -fuzztime $(FUZZTIME) -fuzzminimizetime 100x
	go test ./internal/record -run '^$$' -fuzz FuzzRecords -fuzztime $(FUZZTIME) -fuzzminimizetime 100x
	go test ./internal/resume -run '^$$' -fuzz FuzzDecode -fuzztime $(FUZZTIME) -fuzzminimizetime 100x
	go test ./internal/resume -run '^$$' -fuzz FuzzCuts -fuzztime $(FUZZTIME) -fuzzminimizetime 100x

chaos:
	go run ./test/chaos $(ARGS)

exactly-once:
	go run ./test/cmd/withkafka go test -count=1 -v -timeout 30m ./examples/billing -messages 1000000 -kills 100
	go run ./test/cmd/withkafka go test -count=1 -v -timeout 30m ./examples/archive ./examples/clickhouse -run AfterKills -messages 1000000 -kills 50

cost:
	go test -count=1 ./internal/core -run TestCostIsFlat -v -cost

bench:
	go run ./bench $(ARGS)
