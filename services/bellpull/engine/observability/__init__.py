"""What each window cost, what was lost and why: as records, metrics, spans and stalls."""
