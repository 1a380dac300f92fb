package load_test

import (
	"fmt"
	"testing"

	h "github.com/pgslots/pgslots/internal/harness"
	"github.com/pgslots/pgslots/pgslots/load"
)

type person struct {
	ID, TeamID int64
	BossID     *int64
	Via        string
	Boss       *person
	Team       *team
}

type team struct {
	ID      int64
	Members []*person
}

func TestAGraphGivesEachEntityOnceAndAlwaysTheSame(t *testing.T) {
	t.Parallel()
	db := h.NewDB(t)
	db.Admin.Exec(`CREATE TABLE people (id, boss_id, team_id) AS
		VALUES (1, 2, 10), (2, 3, 20), (3, 1, 10), (4, 4, 20), (5, NULL, 10), (6, 1, 30)`)
	personID, teamID := func(p *person) *int64 { return &p.ID }, func(t *team) *int64 { return &t.ID }
	teamOf := func(p *person) *int64 { return &p.TeamID }
	people, teams := load.NewKind("person", personID), load.NewKind("team", teamID)
	load.LinkOne(people, "team", teams, load.Query[team]("SELECT unnest($1::bigint[]) AS id"), teamOf, teamID, func(p *person, t *team) { p.Team = t })
	load.LinkOne(people, "boss", people, load.Query[person]("SELECT *, 'boss' AS via FROM people WHERE id = ANY($1) ORDER BY id"),
		func(p *person) *int64 { return p.BossID }, personID, func(p, boss *person) { p.Boss = boss })
	load.LinkMany(teams, "members", people, load.Query[person]("SELECT *, 'team' AS via FROM people WHERE team_id = ANY($1) ORDER BY id"),
		teamID, teamOf, func(t *team, members []*person) { t.Members = members })
	root := load.Query[person]("SELECT p.*, 'root' AS via FROM people p, generate_series(1, 2) WHERE id = $1").WithArgs(1)

	pool := h.Pool(t, db.DSN, 6)
	group, err := load.OpenGroup(t.Context(), pool, load.Options{})
	h.Check(t, err)
	defer func() { h.Check(t, group.Close(t.Context())) }()
	for range 5 {
		for _, source := range []load.Source{load.Snapshot(pool), load.ReadCommitted(pool), load.Conn(db.Admin.Conn), group.Source()} {
			roots, all, err := load.Graph(t.Context(), source, people, root, load.Options{})
			h.Check(t, err)
			reached := ""
			for _, p := range people.In(all) {
				reached += fmt.Sprintf("%d:%s:%d ", p.ID, p.Via, len(p.Team.Members))
			}
			h.Equal(t, "people", reached, "1:root:3 2:boss:2 3:team:3 5:team:3 4:team:2 ")
			h.Equal(t, "roots and teams", [2]int{len(roots), len(teams.In(all))}, [2]int{1, 2})
			first := roots[0]
			h.Equal(t, "cycles close", first.Boss.Boss.Boss == first && first.Team.Members[0] == first && first.Team.Members[2].Boss == nil, true)
		}
	}
	_, _, err = load.Graph(t.Context(), load.Snapshot(pool), people, root, load.Options{MaxEntities: 3})
	h.ErrorIs(t, err, load.ErrTooLarge)
	wantPath(t, err, "team.members")
}
