// Package alarm lets code that has no clock say when it next has something to do.
package alarm

import "time"

// An Alarm keeps the earliest time that it has been set to. The zero value is not set.
type Alarm struct{ at time.Time }

// Set has the alarm go off at the latest at a time. The zero time means never.
func (a *Alarm) Set(at time.Time) { a.at = Earliest(a.at, at) }

// Due reports whether a time has come. If it has not, Due sets the alarm for it.
func (a *Alarm) Due(now, at time.Time) bool {
	if now.Before(at) {
		a.Set(at)
		return false
	}
	return true
}

// Next returns when the alarm goes off, or false if it is not set.
func (a *Alarm) Next() (time.Time, bool) { return a.at, !a.at.IsZero() }

// Clear unsets the alarm.
func (a *Alarm) Clear() { a.at = time.Time{} }

// Earliest returns the earlier of two times. The zero time means never.
func Earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
