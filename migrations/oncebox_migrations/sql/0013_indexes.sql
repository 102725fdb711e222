CREATE INDEX IF NOT EXISTS effect_in_line ON oncebox.effect (line, id) WHERE line IS NOT NULL AND finished_at IS NULL;
CREATE INDEX IF NOT EXISTS effect_sent_in_line ON oncebox.effect (line, id) WHERE line IS NOT NULL AND attempt > 0;
