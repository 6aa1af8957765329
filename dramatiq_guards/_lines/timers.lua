-- Each address has a sorted set of timers. A thread that wants work serves the ones that are due.
-- A timer's name starts with what it is for: a waiter, a lane, or the address's line on a key.
--
-- Workers know when each address is next due, so a timer that comes forward is announced.
local request = require('request')

local now, prefix = request.now, request.prefix
local DUE = prefix .. 'due:'
-- Among timers of one time a waiter's sorts first, so that a dead worker's message is back in line before its
-- lock passes on.
local timers = {WAITER = '!', LANE = 'l', KEY = 'k'}

-- A later timer needs no announcement, because every heartbeat brings the times.
local ANNOUNCED_WITHIN = 3000

-- By address and name: the times that this script has brought forward, and those that workers knew of.
local news, known = {}, {}

function timers.first(address)
  local entry = redis.call('ZRANGE', DUE .. address, '0', '0', 'WITHSCORES')
  return entry[1], entry[2] and tonumber(entry[2])
end

function timers.time_of(address, name)
  return tonumber(redis.call('ZSCORE', DUE .. address, name))
end

local function note(address, name, at)
  if at >= (known[address .. name] or now + ANNOUNCED_WITHIN) then return end
  news[address] = news[address] or {}
  news[address][name] = at
end

function timers.set(address, name, at)
  redis.call('ZADD', DUE .. address, at, name)
  note(address, name, at)
end

-- Brings a timer forward, never back: looking early is harmless, and looking late is not.
function timers.advance(address, name, at)
  if at < request.NEVER and redis.call('ZADD', DUE .. address, 'LT', 'CH', at, name) == 1 then
    note(address, name, at)
  end
end

-- Makes a timer that is due look longer overdue. Workers know that it is due, so this is not announced.
function timers.backdate(address, name, at)
  redis.call('ZADD', DUE .. address, 'LT', at, name)
end

-- `was` is given for a timer that is being served. Workers knew of that time, so a later one is no news.
function timers.clear(address, name, was)
  redis.call('ZREM', DUE .. address, name)
  if news[address] and news[address][name] then
    news[address][name] = nil
  elseif was then
    known[address .. name] = was
  end
end

request.savers[#request.savers + 1] = function()
  for address, times in pairs(news) do
    local soonest = request.NEVER
    for _, at in pairs(times) do soonest = math.min(soonest, at) end
    if soonest < request.NEVER then
      redis.pcall('PUBLISH', prefix .. 'news', string.format('due %.0f %s', soonest - now, address))
    end
  end
end

return timers
