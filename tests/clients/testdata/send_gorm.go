// It sends on a GORM transaction that is rolled back, and then twice on one that commits.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/pgslots/pgslots/pgslots/batch"
)

func main() {
	db, err := gorm.Open(postgres.Open(""), &gorm.Config{PrepareStmt: true})
	if err != nil {
		log.Fatal(err)
	}
	for _, outcome := range []error{errors.New("undone"), nil, nil} {
		fmt.Println(db.Transaction(func(tx *gorm.DB) error {
			sent, err := batch.SendSQL(context.Background(), tx.Statement.ConnPool, "d", fmt.Sprint(outcome), batch.SendOptions{DedupKey: "k"})
			fmt.Print(sent.Duplicate, " ")
			return errors.Join(err, outcome)
		}))
	}
}
