-- A key's line is the sorted set `line:<key>`. Each address has its own part of it, so that a worker finds what it can
-- run without passing anything else. groups.lua says what stands in it.
local request = require('request')
local timers = require('timers')

local prefix = request.line_prefix
local lines = {}
local addresses, bookings = {}, {}

function lines.name_of(key)
  return prefix .. 'line:' .. key
end

-- For a sorted set whose members are `start`, an address, a tab or a newline, and more: each address's first `more`.
function lines.firsts(name, start)
  local firsts, from = {}, '[' .. start
  while true do
    local member = redis.call('ZRANGEBYLEX', name, from, '(' .. start .. '~', 'LIMIT', '0', '1')[1]
    if not member then return firsts end
    local address, more = string.match(member, '^([^\t]*)\t(.*)$', #start + 1)
    firsts[address], from = more, '(' .. start .. address .. '\v'
  end
end

-- As a set. It may name an address whose part this script has emptied.
function lines.addresses(key)
  addresses[key] = addresses[key] or lines.firsts(lines.name_of(key), '')
  return addresses[key]
end

-- See bookings.lua.
function lines.booking(key)
  if bookings[key] == nil then
    local stored = redis.call('GET', prefix .. 'booking:' .. key)
    bookings[key] = stored and cjson.decode(stored)
  end
  return bookings[key]
end

function lines.set_booking(key, booking)
  local name = prefix .. 'booking:' .. key
  bookings[key] = booking or false
  if booking then redis.call('SET', name, cjson.encode(booking)) else redis.call('DEL', name) end
end

-- Has workers look again at whatever waits for the key. Returns whether anything does.
function lines.wake(key)
  local booking = lines.booking(key)
  if booking then timers.advance(booking.address, timers.WAITER .. booking.waiter, request.now) end
  return lines.wake_line(key) or booking ~= false
end

function lines.wake_line(key)
  for address in pairs(lines.addresses(key)) do timers.advance(address, timers.LINE .. key, request.now) end
  return next(lines.addresses(key)) ~= nil
end

return lines
