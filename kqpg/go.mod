module github.com/kqbatch/kqbatch/kqpg

go 1.26.0

require (
	github.com/jackc/pgx/v5 v5.13.0
	github.com/kqbatch/kqbatch v0.0.0-20261231040942-117893d0273a
	github.com/segmentio/kafka-go v0.4.51
)

require (
	github.com/emirpasic/gods v1.18.1 // indirect
	github.com/jackc/pgpassfile v1.0.0 // indirect
	github.com/jackc/pgservicefile v0.0.0-20240606120523-5a60cdf6a761 // indirect
	github.com/jackc/puddle/v2 v2.2.3 // indirect
	github.com/klauspost/compress v1.20.5 // indirect
	github.com/pierrec/lz4/v4 v4.1.34 // indirect
	github.com/twmb/franz-go v1.22.3 // indirect
	github.com/twmb/franz-go/pkg/kmsg v1.15.2 // indirect
	github.com/xdg-go/scram v1.4.0 // indirect
	github.com/xdg-go/stringprep v1.0.4 // indirect
	golang.org/x/sync v0.25.0 // indirect
	golang.org/x/text v0.44.0 // indirect
)

replace github.com/kqbatch/kqbatch => ../
