#!/bin/sh
# Stands in for the command of this name while apt-install runs, and starts nothing.
