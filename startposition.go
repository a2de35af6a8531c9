package kqbatch

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/kqbatch/kqbatch/internal/group"
)

const (
	offsetFirst = "first"
	offsetLast  = "last"
	offsetNone  = "none"
)

var errOffset = errors.New(`want "first", "last", "none", an age such as "24h" or "7d", or a time such as "2026-01-31T09:00:00Z"`)

// parseOffset reads Config.Offset.
func parseOffset(text string) (group.Origin, error) {
	text = strings.ToLower(strings.TrimSpace(text))
	switch text {
	case offsetFirst:
		return group.Origin{Rule: group.FromFirst}, nil
	case offsetLast:
		return group.Origin{Rule: group.FromLast}, nil
	case offsetNone:
		return group.Origin{Rule: group.Nowhere}, nil
	}
	if at, err := time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(text, " ", "T", 1))); err == nil {
		return group.Origin{Rule: group.FromTime, Time: at}, nil
	}
	age, _ := time.ParseDuration(text) // 0 on an error
	if number, inDays := strings.CutSuffix(text, "d"); inDays {
		if days, err := strconv.ParseUint(number, 10, 16); err == nil {
			age = time.Duration(days) * day
		}
	}
	if age <= 0 { // "0" may well mean the first offset
		return group.Origin{}, errOffset
	}
	return group.Origin{Rule: group.FromAge, Age: age}, nil
}
