-- The offsets that are applied or dead, for each leader that has written to a partition.
CREATE TABLE IF NOT EXISTS {schema}kqpg_applied (
	consumer_group text           NOT NULL,
	topic          text           NOT NULL,
	topic_id       uuid           NOT NULL,
	partition      integer        NOT NULL,
	leader_epoch   integer        NOT NULL,
	offsets        int8multirange NOT NULL, -- a second claim of an offset sets it to NULL, and so fails
	PRIMARY KEY (consumer_group, topic, topic_id, partition, leader_epoch)
);
-- Under ByKey a row has many ranges, and compressing them would keep its lock.
ALTER TABLE {schema}kqpg_applied ALTER offsets SET STORAGE EXTERNAL;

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
INSERT INTO {schema}kqpg_format SELECT 1 WHERE NOT EXISTS (SELECT FROM {schema}kqpg_format);
