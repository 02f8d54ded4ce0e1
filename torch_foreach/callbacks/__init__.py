"""Callbacks for trainers. Each module imports its own trainer, and nothing else imports one."""
