package main

import (
	"errors"
	"image/color"
	"strconv"
	"strings"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// draw plots the rate against Processors.
func (all results) draw(rows []row, file string) error {
	var (
		ideal, ordered, waitAll, clamped plotter.XYs
		ticks                            plot.ConstantTicks
	)
	for _, r := range rows {
		if !strings.HasPrefix(r.Name, "scale-") {
			continue
		}
		point := func(row, contender string, figure func(sample) float64) plotter.XY {
			median, _ := all.figures(row, contender, figure)
			return plotter.XY{X: float64(r.Processors), Y: median / 1000}
		}
		ideal, ordered = append(ideal, point(r.Name, "ordered", r.ideal)), append(ordered, point(r.Name, "ordered", rate))
		waitAll, clamped = append(waitAll, point(r.Name, "franz-wait-all", rate)), append(clamped, point("scale-1", "clamped", rate))
		if r.Processors == 1 || r.Processors >= 16 {
			ticks = append(ticks, plot.Tick{Value: float64(r.Processors), Label: strconv.Itoa(r.Processors)})
		}
	}
	if len(ordered) == 0 {
		return errors.New("-chart needs the scale rows")
	}
	p := plot.New()
	p.Title.Text = "One partition, batches of 200, a sink that takes 100 ms"
	p.X.Label.Text, p.Y.Label.Text = "Processors", "thousand messages a second"
	var levels plot.ConstantTicks
	for y := 0; float64(y) <= ideal[len(ideal)-1].Y; y += 100 {
		levels = append(levels, plot.Tick{Value: float64(y), Label: strconv.Itoa(y)})
	}
	p.X.Tick.Marker, p.Y.Tick.Marker, p.Y.Min = ticks, levels, 0
	p.Title.Padding, p.Legend.Padding, p.Legend.YOffs = vg.Points(10), vg.Points(4), vg.Points(-20)
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs = true, true, vg.Points(10)
	p.Add(plotter.NewGrid())
	for _, series := range []struct {
		name  string
		xys   plotter.XYs
		color color.Color
		shape draw.GlyphDrawer
	}{
		{"kqbatch, OrderedCommit", ordered, color.RGBA{0, 114, 178, 255}, draw.CircleGlyph{}},
		{"ideal", ideal, color.Black, nil},
		{"franz-go, wait for all", waitAll, color.RGBA{213, 94, 0, 255}, draw.BoxGlyph{}},
		{"kqbatch, clamped (one batch at a time)", clamped, color.RGBA{0, 158, 115, 255}, draw.PyramidGlyph{}},
	} {
		line, points, err := plotter.NewLinePoints(series.xys)
		if err != nil {
			return err
		}
		line.Color, line.Width, points.Color, points.Shape = series.color, vg.Points(2), series.color, series.shape
		p.Add(line)
		if series.shape == nil {
			line.Width, line.Dashes = vg.Points(1), []vg.Length{vg.Points(4), vg.Points(4)}
			p.Legend.Add(series.name, line)
			continue
		}
		p.Add(points)
		p.Legend.Add(series.name, line, points)
	}
	p.X.Max, p.Y.Max = 1.03*p.X.Max, 1.03*p.Y.Max
	return p.Save(8*vg.Inch, 4.2*vg.Inch, file)
}

// A limitAt is an adaptive consumer's limit, and its sink's capacity, at one moment.
type limitAt struct {
	at              time.Duration
	limit, capacity int
}

func drawLimits(samples []limitAt, file string) error {
	var limits, capacities plotter.XYs
	for _, s := range samples {
		limits = append(limits, plotter.XY{X: s.at.Seconds(), Y: float64(s.limit)})
		capacities = append(capacities, plotter.XY{X: s.at.Seconds(), Y: float64(s.capacity)})
	}
	limit, limitErr := plotter.NewLine(limits)
	capacity, capacityErr := plotter.NewLine(capacities)
	if err := errors.Join(limitErr, capacityErr); err != nil {
		return err
	}
	limit.Color, limit.Width = color.RGBA{0, 114, 178, 255}, vg.Points(1.2)
	capacity.Dashes = []vg.Length{vg.Points(4), vg.Points(4)}
	p := plot.New()
	p.Title.Text, p.Title.Padding = "Adaptive, with a ceiling of 256, against a 20 ms sink whose capacity changes", vg.Points(10)
	p.X.Label.Text, p.Y.Label.Text = "seconds", "calls at once"
	p.Add(plotter.NewGrid(), limit, capacity)
	p.Legend.Add("the limit", limit)
	p.Legend.Add("what the sink serves at once", capacity)
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs, p.Legend.Padding = true, true, vg.Points(40), vg.Points(4)
	p.Y.Min, p.Y.Max = 0, 1.05*p.Y.Max
	return p.Save(8*vg.Inch, 3.6*vg.Inch, file)
}
