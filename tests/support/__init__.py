"""What tests share. Workers and scripts import parts of it, so this file imports nothing."""
