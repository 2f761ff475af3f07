"""Ann's client in encrypted rooms, on matrix-nio, which shares no code with the broker but the ratchet.

Each line of input is a message to send. Each line of output is a message that it has decrypted.
"""

import asyncio
import io
import json
import sys
from typing import Any

import nio
from nio.crypto import attachments


async def send(client: nio.AsyncClient, order: dict[str, Any]) -> None:
    while order["room"] not in client.rooms or client.rooms[order["room"]].member_count < 2:
        await client.synced.wait()
    content = {"msgtype": "m.text", "body": order["text"]}
    if "file" in order:
        sealed, keys = attachments.encrypt_attachment(order["file"].encode())
        uploaded, _ = await client.upload(io.BytesIO(sealed), filesize=len(sealed))
        content |= {"msgtype": "m.file", "filename": "a.txt", "file": {**keys, "url": uploaded.content_uri}}
    await client.room_send(order["room"], "m.room.message", content, ignore_unverified_devices=True)


async def main() -> None:
    server, user, device, token, folder = sys.argv[1:]
    client = nio.AsyncClient(server, user, store_path=folder)
    client.restore_login(user, device, token)
    await client.keys_upload()

    async def show(_: nio.MatrixRoom, event: nio.Event) -> None:
        if event.sender == user or not event.decrypted:
            return
        content = event.source["content"]
        if file := content.get("file"):
            sealed = (await client.download(file["url"])).body
            clear = attachments.decrypt_attachment(
                sealed, file["key"]["k"], file["hashes"]["sha256"], file["iv"]
            )
            content["data"] = clear.decode()
        print(json.dumps(content), flush=True)

    async def join(room: nio.MatrixRoom, _: nio.InviteMemberEvent) -> None:
        await client.join(room.room_id)

    client.add_event_callback(show, nio.Event)
    client.add_event_callback(join, nio.InviteMemberEvent)
    syncing = asyncio.create_task(client.sync_forever(timeout=500))
    print("{}", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        await send(client, json.loads(line))
        print("{}", flush=True)
    syncing.cancel()


asyncio.run(main())
