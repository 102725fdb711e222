apiVersion: v2
name: oncebox
description: A transactional outbox and effect dispatcher for AI agents.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
