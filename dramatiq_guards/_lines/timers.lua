-- Each address has a sorted set of timers. A thread that wants work serves the ones that are due.
-- A timer's name starts with what it is for: a waiter, a waiter's deadline, or the address's part of a key's line.
--
-- Workers know when each address is next due, so a timer that comes forward is announced.
-- Most timers are set and served by one script, so they reach Redis only when it ends.
local request = require('request')

local now, NEVER = request.now, request.NEVER
local DUE = request.line_prefix .. 'due:'
-- Among timers of one time a waiter's sorts first, so that a dead worker's message is back in line before its
-- lock passes on.
local timers = {WAITER = '!', DEADLINE = 'd', LINE = 'k'}

-- A later timer needs no announcement, because every heartbeat brings the times.
local ANNOUNCED_WITHIN = 3000

-- By address:
--   times    what this script has set, by name
--   cleared  the stored timers that it has removed
--   due      the names that it has made due, in that order
--   first    the first time that was stored when it began, once that has been read
local by_address = {}

local function changes_at(address)
  by_address[address] = by_address[address] or {times = {}, cleared = {}, due = {}}
  return by_address[address]
end

-- Brings a timer forward, never back: looking early is harmless, and looking late is not.
function timers.advance(address, name, at)
  local changes = changes_at(address)
  if at >= (changes.times[name] or NEVER) then return end
  changes.times[name] = at
  if at <= now then changes.due[#changes.due + 1] = name end
end

function timers.clear(address, name)
  local changes = changes_at(address)
  changes.times[name], changes.cleared[name] = nil, true
end

function timers.time_of(address, name)
  local changes = changes_at(address)
  local stored = not changes.cleared[name] and tonumber(redis.call('ZSCORE', DUE .. address, name))
  return math.min(stored or NEVER, changes.times[name] or NEVER)
end

-- What this script changes counts once it has been saved.
function timers.first(address)
  return tonumber(redis.call('ZRANGE', DUE .. address, '0', '0', 'WITHSCORES')[2]) or NEVER
end

-- Returns a function that gives the name and time of the address's next due timer, until that is cleared.
-- Up to `most` stored timers come first, and then those that this script has made due.
function timers.due_at(address, most)
  local changes, next_stored, next_new = changes_at(address), 1, 1
  local stored = redis.call('ZRANGEBYSCORE', DUE .. address, '-inf', now, 'WITHSCORES', 'LIMIT', '0', most)
  changes.first = tonumber(stored[2])
  return function()
    while stored[next_stored] and changes.cleared[stored[next_stored]] do next_stored = next_stored + 2 end
    if stored[next_stored] then return stored[next_stored], tonumber(stored[next_stored + 1]) end
    while changes.due[next_new] and (changes.times[changes.due[next_new]] or NEVER) > now do next_new = next_new + 1 end
    return changes.due[next_new], now
  end
end

function timers.save()
  for address, changes in pairs(by_address) do
    local cleared, times, soonest = {}, {}, NEVER
    for name in pairs(changes.cleared) do cleared[#cleared + 1] = name end
    for name, at in pairs(changes.times) do
      times[#times + 1], times[#times + 2], soonest = at, name, math.min(soonest, at)
    end
    if soonest < now + ANNOUNCED_WITHIN and math.max(soonest, now) < (changes.first or timers.first(address)) then
      redis.pcall('PUBLISH', request.prefix .. 'news', string.format('due %.0f %s', soonest - now, address))
    end
    if cleared[1] then redis.call('ZREM', DUE .. address, unpack(cleared)) end
    if times[1] then redis.call('ZADD', DUE .. address, 'LT', unpack(times)) end
  end
  by_address = {}
end

return timers
