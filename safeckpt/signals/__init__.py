"""Signal handlers, and loader workers that outlive a signal to the whole job."""
