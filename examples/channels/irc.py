#!/usr/bin/env python3
"""An IRC channel for Nacelle. docs/channels/external.md has its settings and the protocol."""

import argparse
import asyncio
import base64
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# A line has 512 bytes, which include the prefix that the server adds when it passes the line on.
LINE_BYTES = 350
SILENCE_SECONDS = 120
CONTROLS = re.compile(r"\x03(\d\d?(,\d\d?)?)?|[\x00-\x08\x0a-\x1f]")
TARGET = re.compile(r"[^\s,:$\x00-\x1f][^\s,\x00-\x1f]*")
REFUSALS = {"401", "403", "404", "442", "477", "486", "716"}
JOIN_REFUSALS = {"403", "405", "471", "473", "474", "475", "477"}
LOGIN_REFUSALS = {"432", "464", "465", "904", "905"}


class DownError(Exception):
    """The connection cannot go on. A permanent cause needs a person."""

    def __init__(self, cause: str, permanent: bool = False) -> None:
        super().__init__(cause)
        self.permanent = permanent


@dataclass
class Line:
    tags: dict[str, str]
    source: str
    command: str
    params: list[str]

    @staticmethod
    def parse(text: str) -> "Line":
        tags, source = "", ""
        if text.startswith("@"):
            tags, _, text = text[1:].partition(" ")
        if text.startswith(":"):
            source, _, text = text[1:].partition(" ")
        middle, colon, trailing = text.partition(" :")
        command, *params = middle.split() or [""]
        pairs = (tag.partition("=") for tag in tags.split(";"))
        return Line(
            {key: value for key, _, value in pairs}, source, command, params + [trailing] * bool(colon)
        )


def tell(kind: str, **fields: object) -> None:
    print(json.dumps({"type": kind, **fields}), flush=True)


def irc_lines(text: str) -> Iterator[str]:
    """Without control characters, which could start a command of their own."""
    for line in text.splitlines():
        rest = CONTROLS.sub("", line).rstrip()
        while rest:
            piece = rest.encode()[:LINE_BYTES].decode(errors="ignore")
            if piece != rest and " " in piece.strip():
                piece = piece[: piece.rindex(" ") + 1]
            yield piece
            rest = rest[len(piece) :]


class Bot:
    def __init__(self, options: argparse.Namespace, writer: asyncio.StreamWriter) -> None:
        self.options = options
        self.writer = writer
        self.nick: str = options.nick
        self.joining = {name.lower() for name in options.join}
        self.unacknowledged: dict[str, dict[str, object]] = {}
        # What the server said against the text being sent, and its sign of having read all of it.
        self.refusal: str | None = None
        self.caught_up = asyncio.Event()
        self.outbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()

    def send(self, line: str) -> None:
        self.writer.write(line.encode(errors="replace") + b"\r\n")

    def register(self) -> None:
        self.send("CAP REQ :account-tag")
        if password := os.environ.get("IRC_PASSWORD"):
            self.send(f"PASS :{password}")
        self.send(f"NICK {self.nick}")
        self.send(f"USER {self.nick} 0 * :Nacelle")
        self.send("CAP REQ :sasl" if "IRC_SASL_PASSWORD" in os.environ else "CAP END")

    async def read_server(self, reader: asyncio.StreamReader) -> None:
        asked = False
        while True:
            try:
                raw = await asyncio.wait_for(reader.readline(), SILENCE_SECONDS)
            except TimeoutError:
                if asked:
                    raise DownError("the IRC server stopped answering") from None
                self.send("PING :alive")
                asked = True
                continue
            if not raw:
                raise DownError("the IRC server closed the connection")
            asked = False
            self.handle(Line.parse(raw.decode(errors="replace").rstrip("\r\n")))

    def handle(self, line: Line) -> None:
        is_own = line.source.partition("!")[0].lower() == self.nick.lower()
        match line.command, line.params:
            case "PING", [token, *_]:
                self.send(f"PONG :{token}")
            case "PONG", [*_, "sent"]:
                self.caught_up.set()
            case "PRIVMSG", [target, text] if not is_own and "bot" not in line.tags:
                self.receive(line, target, text)
            case "JOIN", [channel, *_] if is_own:
                self.joining.discard(channel.lower())
                self.announce()
            case "NICK", [nick] if is_own:
                self.nick = nick
            case "KICK", [channel, nick, *_] if nick.lower() == self.nick.lower():
                print(f"kicked from {channel}", file=sys.stderr)
            case code, [_, channel, *_, why] if code in JOIN_REFUSALS and channel.lower() in self.joining:
                raise DownError(f"cannot join {channel}: {why}", True)
            case code, [*_, why] if code in REFUSALS:
                self.refusal = why
            case "ERROR", [why]:
                raise DownError(f"the IRC server said: {why}", "password" in why.lower())
            case _:
                self.log_in(line)

    def log_in(self, line: Line) -> None:
        match line.command, line.params:
            case "CAP", [_, "ACK", granted] if granted.strip() == "sasl":
                self.send("AUTHENTICATE PLAIN")
            case "CAP", [_, "NAK", refused] if refused.strip() == "sasl":
                raise DownError("this server has no SASL: use IRC_PASSWORD instead", True)
            case "AUTHENTICATE", ["+"]:
                login = f"\0{self.options.nick}\0{os.environ.get('IRC_SASL_PASSWORD', '')}"
                self.send(f"AUTHENTICATE {base64.b64encode(login.encode()).decode()}")
            case "903", _:
                self.send("CAP END")
            case "433", _:
                self.nick += "_"
                self.send(f"NICK {self.nick}")
            case "001", [nick, *_]:
                self.nick = nick
                for channel in self.joining:
                    self.send(f"JOIN {channel}")
                self.announce()
            case code, [*_, why] if code in LOGIN_REFUSALS:
                raise DownError(f"the server refused the login ({why}): check the nick and password", True)

    def announce(self) -> None:
        if not self.joining:
            tell("connected")

    def receive(self, line: Line, target: str, text: str) -> None:
        nick = line.source.partition("!")[0]
        if text.startswith("\x01ACTION "):
            text = f"* {nick} {text.removeprefix(chr(1) + 'ACTION ')}"
        elif text.startswith("\x01"):
            return
        text = CONTROLS.sub("", text)
        direct = target.lower() == self.nick.lower()
        # IRC has no mentions but this custom.
        address = re.match(rf"@?{re.escape(self.nick)}[:,]\s*", text, re.IGNORECASE)
        # Anyone can take a nick, so a person is their account, or else their whole mask.
        sender = (line.tags.get("account") or line.source).lower()
        event: dict[str, object] = {
            "id": uuid.uuid4().hex,
            "chat": sender_chat(nick, sender) if direct else target.lower(),
            "chat_name": nick if direct else target,
            "sender": sender,
            "sender_name": nick,
            "text": text[address.end() :] if address else text,
            "mention": bool(address),
            "direct": direct,
        }
        self.unacknowledged[str(event["id"])] = event
        tell("event", **event)

    async def read_broker(self) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=1 << 24)
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
        async for raw in reader:
            line: dict[str, Any] = json.loads(raw)
            match line:
                case {"type": "ack", "id": key, "outcome": "retry"}:
                    loop.call_later(5, lambda event: tell("event", **event), self.unacknowledged[key])
                case {"type": "ack", "id": key}:
                    self.unacknowledged.pop(key, None)
                case {"type": "post"}:
                    self.outbox.put_nowait(line)
                case {"request": number}:
                    tell("result", request=number, error="IRC cannot do that", permanent=True)

    async def post(self) -> None:
        while True:
            request = await self.outbox.get()
            target = request["chat"].partition(" ")[0]
            self.refusal = None if TARGET.fullmatch(target) else "that is neither a channel nor a nick"
            notes = [f"[{file['name']} cannot be sent over IRC]" for file in request["files"]]
            for line in irc_lines("\n".join([request["text"], *notes])):
                if self.refusal:
                    break
                self.caught_up.clear()
                self.send(f"PRIVMSG {target} :{line}")
                # IRC confirms nothing, but a refusal comes before the answer to a later ping.
                self.send("PING :sent")
                await self.caught_up.wait()
                await asyncio.sleep(self.options.pace)
            if self.refusal:
                tell("result", request=request["request"], error=self.refusal, permanent=True)
            else:
                tell("result", request=request["request"], value=request["key"])


def sender_chat(nick: str, sender: str) -> str:
    """Whoever takes this nick later gets a chat of their own, and not this one's history."""
    return f"{nick.lower()} {sender}"


async def serve(options: argparse.Namespace) -> None:
    reader, writer = await asyncio.open_connection(options.host, options.port, ssl=not options.no_tls or None)
    bot = Bot(options, writer)
    bot.register()
    tasks = [asyncio.create_task(work) for work in (bot.read_server(reader), bot.read_broker(), bot.post())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, default=6697)
    parser.add_argument("--no-tls", action="store_true")
    parser.add_argument("--nick", required=True)
    parser.add_argument("--join", action="append", default=[], metavar="CHANNEL")
    parser.add_argument("--pace", type=float, default=1.0, help="seconds between lines")
    options = parser.parse_args()
    try:
        asyncio.run(serve(options))
    except DownError as error:
        tell("down", error=str(error), permanent=error.permanent)
    except OSError as error:
        tell("down", error=f"cannot reach {options.host}:{options.port}: {error}")


if __name__ == "__main__":
    main()
