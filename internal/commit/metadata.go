package commit

import (
	"math/bits"
	"strings"
)

// A Section is one feature's part of a commit's metadata. It begins with its version, such as
// "kqbatch:2:". Readers take the sections in the order in which they are written.
type Section struct {
	// A Required section is always written whole. If the broker refuses that, the commit fails.
	Required bool
	// Encode returns the section. One that is not Required must fit in room, and may be empty.
	Encode func(room int) string
}

// Metadata joins sections, in their order. Those that are Required get their room first.
func (c *Committer) Metadata(sections ...Section) string {
	texts := make([]string, len(sections))
	room := c.cfg.MetadataLimit
	for _, required := range []bool{true, false} {
		for i, section := range sections {
			if section.Required == required {
				texts[i] = section.Encode(max(room, 0))
				room -= len(texts[i])
			}
		}
	}
	return strings.Join(texts, "")
}

// MetadataLimit returns the length that metadata is kept to.
func (c *Committer) MetadataLimit() int { return c.cfg.MetadataLimit }

// lowerMetadataLimit goes to the next power of two below a length that the broker has refused.
func (c *Committer) lowerMetadataLimit(refused int) {
	limit := 1 << bits.Len(uint(refused-1)) >> 1
	c.cfg.MetadataLimit = min(c.cfg.MetadataLimit, limit)
}
