// Package exactlyonce tests kqpg on a PostgreSQL server, from here so that kqpg's users need none of the rig.
package exactlyonce
