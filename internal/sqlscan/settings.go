package sqlscan

import (
	"strconv"
	"strings"
)

// Past these bounds a text counts as one that may change any setting, and a value is cut.
const (
	maxSettings     = 64
	maxSettingValue = 200
)

// Setting is a SET, a RESET or a call of set_config().
type Setting struct {
	Name, Value Operand
	Local       bool
}

// Operand is a constant with no quotes, or else the number of a parameter.
type Operand struct {
	Text      string
	Parameter int
}

// settingsBySyntax are those that SET calls by other words.
var settingsBySyntax = map[string]string{"authorization": "session_authorization", "schema": "search_path"}

func (s *scan) readSettings(p phrase) {
	switch {
	case p[0].is("set"), p[0].is("reset"):
		s.Unsettles = true
		s.readSet(p[1:])
	case p[0].is("discard"), p[0].is("do"):
		s.Unsettles, s.Resets = true, true
	case p[0].is("call"):
		s.Unsettles = true
	}
	for i, t := range p {
		if t.is("set_config") {
			s.readSetConfig(p[i+1:])
		}
	}
}

func (s *scan) readSet(p phrase) {
	local := p.startsWith("local") && !p.at(1).is(".")
	for (p.startsWith("local") || p.startsWith("session")) && !p.at(1).is(".") {
		p = p[1:]
	}
	name, i := p.at(0).text, 1
	for ; p.at(i).is(".") && p.at(i+1).isName(); i += 2 {
		name += "." + p.at(i+1).text
	}
	if other, found := settingsBySyntax[name]; found {
		name = other
	}
	var value []string
	for _, t := range p[min(i, len(p)):].skip("to", "=") {
		value = append(value, s.operand(t).Text)
	}
	if name == "all" || !p.at(0).isName() || p.at(i).is("&") {
		s.Resets = true
	} else {
		s.addSetting(Setting{Operand{Text: strings.Clone(name)}, Operand{Text: strings.Join(value, "")}, local})
	}
}

// readSetConfig takes the tokens after the function's name. Of a value that is an expression, it keeps the first constant.
func (s *scan) readSetConfig(call phrase) {
	var arguments [3]token
	argument, depth := 0, 0
	for _, t := range call {
		switch {
		case t.is("("):
			depth++
		case t.is(")"):
			depth--
		case t.is(",") && depth == 1:
			argument++
		case t.isConstant() && argument < len(arguments) && arguments[argument].kind == 0:
			arguments[argument] = t
		}
		if depth <= 0 || argument > len(arguments) {
			break
		}
	}
	name, follows := call.at(1), call.at(2)
	if isPlain := name.kind == literal && (name.text[0] == '\'' || name.text[0] == '$' && isDigit(name.text[1])); isPlain && (follows.is(",") || follows.is(":")) {
		s.setConfigs++
		s.addSetting(Setting{s.operand(name), s.operand(arguments[1]), !arguments[2].is("false")})
	}
}

func (s *scan) addSetting(setting Setting) {
	if len(s.Settings) == maxSettings {
		s.Resets = true
		return
	}
	s.Settings = append(s.Settings, setting)
}

func (s *scan) operand(t token) Operand {
	if digits, found := strings.CutPrefix(t.text, "$"); found {
		if number, err := strconv.Atoi(digits); err == nil {
			return Operand{Parameter: number}
		}
	}
	return Operand{Text: strings.Trim(string(s.source[t.start:min(t.end, t.start+maxSettingValue)]), `'"`)}
}
