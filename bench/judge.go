package main

import (
	"fmt"
	"math"
	"regexp"
	"slices"
)

// target bounds a ratio. With several ratios, the worst one counts.
type target struct {
	title  string
	bound  bound
	ratios []ratio
}

type bound struct {
	limit  float64
	atMost bool
	unit   string
}

func atLeast(limit float64) bound { return bound{limit, false, "x"} }
func atMost(limit float64) bound  { return bound{limit, true, "x"} }

func (b bound) String() string {
	return map[bool]string{false: "at least ", true: "at most "}[b.atMost] + significant(b.limit) + b.unit
}

// worse reports whether x is further than y from meeting the bound.
func (b bound) worse(x, y float64) bool { return (x > y) == b.atMost && x != y }

type ratio struct{ over, under reading }

// reading is the lowest value of a figure in some measurements. With no titles it is a constant.
type reading struct {
	titles   []string
	figure   figure
	constant float64
}

// read reports whether any of the measurements was run. The value is NaN if none got that far.
func (r reading) read(all map[string]figures) (lowest measurement, ran bool) {
	if len(r.titles) == 0 {
		return measurement{Value: r.constant}, true
	}
	lowest.Value = math.NaN()
	for _, title := range r.titles {
		m, measured := all[title][r.figure]
		ran = ran || all[title] != nil
		// The memory of a proxy that never got going says nothing of its peak.
		if measured && (!m.AtLeast || r.figure != peakMemory) && (math.IsNaN(lowest.Value) || m.Value < lowest.Value) {
			lowest = m
		}
	}
	return lowest, ran
}

// judge returns a row for each target whose measurements were run.
func judge(all map[string]figures) (rows [][]string) {
	for _, t := range targets() {
		if row := t.judge(all); row != nil {
			rows = append(rows, row)
		}
	}
	return rows
}

func (t target) judge(all map[string]figures) []string {
	var worst float64
	var measured string
	for i, r := range t.ratios {
		over, overRan := r.over.read(all)
		under, underRan := r.under.read(all)
		value := over.Value / under.Value
		switch {
		case !overRan || !underRan:
			return nil
		// A figure that was cut short is a lower bound, which can prove only that a ratio is high enough.
		case math.IsNaN(value) || under.AtLeast || (over.AtLeast && t.bound.atMost):
			return []string{t.title, t.bound.String(), "not reached", "MISSED"}
		// A packet's cost is a difference, which noise can take below zero.
		case over.Value < 0 || under.Value <= 0:
			return []string{t.title, t.bound.String(), "lost in the noise", "not judged"}
		case i == 0 || t.bound.worse(value, worst):
			worst, measured = value, map[bool]string{true: "over "}[over.AtLeast]+significant(value)+t.bound.unit
			if len(t.ratios) > 1 {
				measured += fmt.Sprintf(" (%s)", r.over.figure)
			}
		}
	}
	return []string{t.title, t.bound.String(), measured, map[bool]string{false: "holds", true: "MISSED"}[t.bound.worse(worst, t.bound.limit)]}
}

// neededFor returns the titles of the measurements that some targets need.
func neededFor(pattern string) (map[string]bool, error) {
	matching, err := regexp.Compile(pattern)
	if err != nil {
		return nil, err
	}
	needed, titles := map[string]bool{}, ""
	for _, t := range targets() {
		titles += "\n  " + t.title
		for _, r := range t.ratios {
			for _, title := range slices.Concat(r.over.titles, r.under.titles) {
				if matching.MatchString(t.title) {
					needed[title] = true
				}
			}
		}
	}
	if len(needed) == 0 {
		return nil, fmt.Errorf("%q matches none of these:%s", pattern, titles)
	}
	return needed, nil
}
