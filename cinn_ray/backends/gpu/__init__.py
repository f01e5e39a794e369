"""What all devices with blocks of threads share. Each family adds its limits, dialect, compiler and launcher."""
