"""A FastAPI route with one INSERT and nothing else, on the same driver and pool as the real one."""

import sys

import uvicorn
from fastapi import FastAPI, Request
from sqlalchemy import text

from oncebox.shared.database import connect_async

app = FastAPI()
engine = connect_async(sys.argv[1], pool_size=10)
INSERT = text("INSERT INTO bare (key, payload) VALUES (:key, CAST(:payload AS jsonb)) RETURNING id")


@app.post("/v1/tools/charge", status_code=201)
async def record(request: Request):
    row = {"key": request.headers["idempotency-key"], "payload": (await request.body()).decode()}
    async with engine.begin() as connection:
        return {"id": await connection.scalar(INSERT, row)}


uvicorn.run(app, port=int(sys.argv[2]), access_log=False, log_level="warning")
