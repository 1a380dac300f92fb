package policy

import (
	"maps"
	"slices"

	"github.com/pgslots/pgslots/internal/yamlfile"
)

// Part is a command that a file's serve section runs.
type Part struct {
	Command string
	// Queue is a governor's.
	Queue string
	Line  int
	// Values and Lines are by key.
	Values map[string][]string
	Lines  map[string]int
}

// Parts reads the serve section. keys has those of each command. Their values are not judged.
func (p *Policy) Parts(keys map[string][]string) (parts []Part, err error) {
	if p.serve == nil {
		return nil, nil
	}
	r := &reader{room: maxAliased + countNodes(&p.serve.Value)}
	read := func(command, queue string, e *yamlfile.Entry) error {
		part := Part{Command: command, Queue: queue, Line: e.Line, Values: map[string][]string{}, Lines: map[string]int{}}
		parts = append(parts, part)
		return r.eachKey(&e.Value, keys[command], func(key string, e *yamlfile.Entry) (err error) {
			if part.Values[key], err = r.names(e); err != nil || len(part.Values[key]) == 0 {
				_, err = scalar(e)
			}
			part.Lines[key] = e.Line
			return err
		})
	}
	err = r.eachKey(&p.serve.Value, slices.Sorted(maps.Keys(keys)), func(command string, e *yamlfile.Entry) error {
		if command != "govern" {
			return read(command, "", e)
		}
		queues, err := yamlfile.Entries(&e.Value)
		if err != nil {
			return atLine(e.Line, `govern takes a line for each queue, such as "app: {latency: 10ms}": %w`, err)
		}
		for _, queue := range queues {
			if err := read(command, queue.Key, &queue); err != nil {
				return err
			}
		}
		return nil
	})
	return parts, err
}
