"""Live objects to trees and back: one adapter for each kind of object."""
