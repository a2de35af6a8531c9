-- Offsets that are applied, dead, or known to hold no message, for each leader that has written to a partition.
CREATE TABLE IF NOT EXISTS {schema}kqpg_claims (
	consumer_group text           NOT NULL,
	topic          text           NOT NULL,
	topic_id       uuid           NOT NULL,
	partition      integer        NOT NULL,
	leader_epoch   integer        NOT NULL,
	offsets        int8multirange NOT NULL,
	-- Open rows are folded into one. A sealed one is too large for that. An inherited one is from
	-- version 1, which also recorded offsets that were passed over.
	state          text           NOT NULL DEFAULT 'open',
	-- The first five columns as one value that GiST can index with no extension.
	log            int8range      NOT NULL GENERATED ALWAYS AS (int8range(
		hashtextextended(topic || '/' || consumer_group, uuid_hash_extended(topic_id, (partition::bigint << 32) + leader_epoch)) >> 1,
		hashtextextended(topic || '/' || consumer_group, uuid_hash_extended(topic_id, (partition::bigint << 32) + leader_epoch)) >> 1, '[]')) STORED,
	id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
	CONSTRAINT kqpg_once EXCLUDE USING gist (log WITH &&, offsets WITH &&)
) WITH (toast_tuple_target = 8160);
ALTER TABLE {schema}kqpg_claims ALTER offsets SET STORAGE EXTERNAL;
CREATE INDEX IF NOT EXISTS kqpg_claims_by_partition ON {schema}kqpg_claims (consumer_group, topic, partition, state);

-- Partitions of which the database has lost committed transactions, until they are read again.
CREATE TABLE IF NOT EXISTS {schema}kqpg_lost (
	consumer_group text    NOT NULL,
	topic          text    NOT NULL,
	topic_id       uuid    NOT NULL,
	partition      integer NOT NULL,
	seek_to        bigint  NOT NULL,
	PRIMARY KEY (consumer_group, topic, topic_id, partition)
);

CREATE TABLE IF NOT EXISTS {schema}kqpg_dead_letters (
	id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
	failed_at      timestamptz NOT NULL DEFAULT now(),
	consumer_group text        NOT NULL,
	topic          text        NOT NULL,
	topic_id       uuid        NOT NULL,
	partition      integer     NOT NULL,
	leader_epoch   integer     NOT NULL,
	kafka_offset   bigint      NOT NULL,
	key            bytea,
	value          bytea,
	header_keys    bytea[]     NOT NULL,
	header_values  bytea[]     NOT NULL,
	kafka_time     timestamptz,
	error          text        NOT NULL,
	attempts       integer     NOT NULL
);

CREATE TABLE IF NOT EXISTS {schema}kqpg_format (version integer PRIMARY KEY);
INSERT INTO {schema}kqpg_format SELECT 2 WHERE NOT EXISTS (SELECT FROM {schema}kqpg_format);

-- From version 1, whose record is kqpg_applied. A process that still writes there has each of its
-- claims copied, so the two versions refuse each other's offsets.
DO $migration$ BEGIN
IF (SELECT version FROM {schema}kqpg_format) = 1 THEN
	IF current_setting('transaction_isolation') <> 'read committed' THEN -- or the copy would miss what commits during the wait
		RAISE 'run these statements after BEGIN ISOLATION LEVEL READ COMMITTED';
	END IF;
	LOCK {schema}kqpg_applied IN SHARE ROW EXCLUSIVE MODE;
	INSERT INTO {schema}kqpg_claims SELECT *, 'inherited' FROM {schema}kqpg_applied;
	CREATE OR REPLACE FUNCTION {schema}kqpg_copy_claim() RETURNS trigger LANGUAGE plpgsql AS $function$ BEGIN
		INSERT INTO {schema}kqpg_claims SELECT NEW.*;
		RETURN NEW;
	EXCEPTION WHEN exclusion_violation THEN
		RAISE not_null_violation USING TABLE = 'kqpg_applied', MESSAGE = 'the offsets are recorded in kqpg_claims';
	END $function$;
	CREATE OR REPLACE TRIGGER kqpg_copy_claim BEFORE INSERT ON {schema}kqpg_applied FOR EACH ROW EXECUTE FUNCTION {schema}kqpg_copy_claim();
	UPDATE {schema}kqpg_format SET version = 2;
END IF;
END $migration$;
