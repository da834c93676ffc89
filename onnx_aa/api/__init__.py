"""What users call: sessions, eager calls, training, and the interfaces of other tools."""
