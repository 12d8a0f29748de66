"""The scan template: one pass over the data, with an order of combination that timing cannot change."""
