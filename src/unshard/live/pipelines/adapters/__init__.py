"""What detaching and switching need to know of each framework's pipelines, private names included."""
