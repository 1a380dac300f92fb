package rule

import (
	"math"
	"slices"
)

// A level is a whole number of slots, or else one of these shares of the time for which one slot is given out.
var shares = []float64{0, LeastShare, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1}

// LeastShare is the lowest level at which the queue still moves.
const LeastShare = 0.05

func above(level float64) float64 {
	if level >= 1 {
		return level + 1
	}
	return shares[slices.Index(shares, level)+1]
}

func below(level float64) float64 {
	if level > 1 {
		return level - 1
	}
	return shares[max(slices.Index(shares, level)-1, 0)]
}

func nearest(value float64) float64 {
	if value >= 1 {
		return math.Round(value)
	}
	i, _ := slices.BinarySearch(shares, value)
	if i > 0 && value-shares[i-1] < shares[i]-value {
		i--
	}
	return shares[i]
}
