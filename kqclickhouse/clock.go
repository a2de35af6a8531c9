package kqclickhouse

import (
	"regexp"
	"slices"
	"strings"
)

// A token counts only within a partition of the table. So a batch that is dated by the clock is taken
// twice, if it comes again on the next day. This file finds the usual ways of doing that.

var (
	clockCall = regexp.MustCompile(`(?i)\b(now|now64|nowInBlock|today|yesterday|current_timestamp|current_date|rand\w*|generateUUID\w*)\(`)
	word      = regexp.MustCompile(identifier)
	alias     = regexp.MustCompile(` AS ` + identifier + `$`)
)

// fromTheClock returns the columns whose expression reads the clock, or another column that does.
func fromTheClock(expressions map[string]string) map[string]bool {
	found := map[string]bool{}
	isFound := func(name string) bool { return found[unquote(name)] }
	for before := -1; len(found) > before; {
		before = len(found)
		for name, expression := range expressions {
			if clockCall.MatchString(expression) || slices.ContainsFunc(word.FindAllString(expression, -1), isFound) {
				found[name] = true
			}
		}
	}
	return found
}

// selected returns the expression of each column that a query names with AS.
func selected(query string) map[string]string {
	expressions := map[string]string{}
	depth, start := 0, 0
	for i := range len(query) {
		switch {
		case query[i] == '(' || query[i] == '[':
			depth++
		case query[i] == ')' || query[i] == ']':
			depth--
		case depth == 0 && (query[i] == ',' || strings.HasPrefix(query[i:], " FROM ")):
			if match := alias.FindStringSubmatch(query[start:i]); match != nil {
				expressions[unquote(match[1])] = strings.TrimSuffix(query[start:i], match[0])
			}
			start = i + 1
		}
	}
	return expressions
}
