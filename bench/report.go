package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"
)

func rate(s sample) float64 { return s.Rate }

// figures returns the median of a figure, and the distance from its lowest to
// its highest as a share of that.
func (all results) figures(row, contender string, figure func(sample) float64) (median, spread float64) {
	var values []float64
	for _, s := range all[[2]string{row, contender}] {
		values = append(values, figure(s))
	}
	n := len(values)
	if n == 0 {
		return 0, 0
	}
	slices.Sort(values)
	median = (values[n/2] + values[(n-1)/2]) / 2
	return median, (values[n-1] - values[0]) / median
}

func cpu(s sample) float64 { return s.CPU }

// paired returns the ratio of two contenders' figures within each round: its geometric mean,
// and the 95 % confidence interval of that.
func (all results) paired(row, contender, base string, figure func(sample) float64) string {
	var logs []float64
	for round, s := range all[[2]string{row, base}] {
		logs = append(logs, math.Log(figure(all[[2]string{row, contender}][round])/figure(s)))
	}
	if len(logs) < 2 || contender == base {
		return ""
	}
	n := float64(len(logs))
	mean, deviation := stat.MeanStdDev(logs, nil)
	margin := distuv.StudentsT{Sigma: 1, Nu: n - 1}.Quantile(0.975) * deviation / math.Sqrt(n)
	return fmt.Sprintf("%.2f (%.2f to %.2f)", math.Exp(mean), math.Exp(mean-margin), math.Exp(mean+margin))
}

func (r row) ideal(s sample) float64 { return float64(r.Processors*chunkSize) / s.SinkSeconds }

// print writes Markdown tables: slow sinks, stuck partitions, no-op sinks, then memory and idling.
func (all results) print(w io.Writer, rows []row) {
	var slow, stuck, fast, rest strings.Builder
	for _, r := range rows {
		title, base := r.Title, "franz-poll"
		switch {
		case slices.Contains(r.Contenders, "franz-default"):
			base = "franz-default"
		case slices.Contains(r.Contenders, bareLoop):
			base = bareLoop
		}
		if *before != "" {
			base = r.Contenders[len(r.Contenders)-1]
		}
		if r.Copy {
			base = "franz-wait-all"
		}
		for _, c := range r.Contenders {
			median := func(figure func(sample) float64) float64 { m, _ := all.figures(r.Name, c, figure); return m }
			perSecond, spread := all.figures(r.Name, c, rate)
			common := fmt.Sprintf("| %s | %s | %.0f | %.1f %% |", title, c, perSecond, 100*spread)
			title = ""
			switch {
			case r.Blocked:
				fmt.Fprintf(&rest, "| %s | %.0f MiB at its peak; %.0f MiB of live heap, and %.0f in `Stats` |\n", r.Title, median(func(s sample) float64 { return s.PeakRSS })/(1<<20),
					median(func(s sample) float64 { return s.Heap })/(1<<20), median(func(s sample) float64 { return s.Buffered })/(1<<20))
			case r.Data.Messages == 0:
				fmt.Fprintf(&rest, "| %s | %.2f %% of a core |\n", r.Title, 100*median(cpu))
			case r.Stuck != "":
				ofIdeal := median(func(s sample) float64 {
					return s.Rate / r.ideal(sample{SinkSeconds: max(r.Sink.Seconds(), s.SinkSeconds)})
				})
				fmt.Fprintf(&stuck, "| %s | %s | %.0f | %.3f | %.1f %% |\n", r.Title, c, perSecond, ofIdeal, 100*median(func(s sample) float64 { return s.Committed }))
			case r.Sink == 0:
				fmt.Fprintf(&fast, "%s %.0f | %.3f | %.0f | %s | %s |\n", common, 1e9*median(cpu), median(func(s sample) float64 { return s.Allocs }),
					median(func(s sample) float64 { return s.PeakRSS })/(1<<20),
					all.paired(r.Name, c, base, rate), all.paired(r.Name, c, base, cpu))
			default:
				sinkTime := median(func(s sample) float64 { return s.SinkSeconds })
				fmt.Fprintf(&slow, "%s %.1f | %.3f |\n", common, 1e3*sinkTime, median(func(s sample) float64 { return s.Rate / r.ideal(s) }))
				if r.Data.Keys == "zipf" {
					fmt.Fprintf(&slow, "| | the limit of its hottest key, %.1f %% of messages | %.0f | | | |\n", 100*hottestShare(), chunkSize/sinkTime/hottestShare())
				}
			}
		}
	}
	table := func(body *strings.Builder, columns ...string) {
		if body.Len() > 0 {
			header(w, columns...)
			fmt.Fprint(w, body)
		}
	}
	table(&slow, "Workload", "Contender", "Messages/s", "Spread", "Sink, ms", "Of ideal")
	table(&stuck, "Workload", "Contender", "The others' messages/s", "Of ideal", "The others committed")
	whose := "the base's"
	if *before != "" {
		whose = "before"
	}
	table(&fast, "Workload", "Contender", "Messages/s", "Spread", "CPU, ns a message", "Allocations a message", "Peak memory, MiB", "Rate ÷ "+whose, "CPU ÷ "+whose)
	table(&rest, "Workload", "ordered")
}

func header(w io.Writer, columns ...string) {
	fmt.Fprintf(w, "\n| %s |\n|%s\n", strings.Join(columns, " | "), strings.Repeat(" --- |", len(columns)))
}
