"""What the commands print: tables, trees and progress for a terminal, and JSON."""
