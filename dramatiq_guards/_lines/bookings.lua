-- Several busy keys may never be free together. So a waiter that keeps being passed over books its own cost at each
-- of them, and waits alone. Others use the rest. A key has one booking, and the best waiter wins it, so the best of
-- all has every key that it needs, and starts.
--
-- A booking is the JSON in `booking:<key>`:
--   waiter, address, rank  whose it is
--   cost                   what it keeps, as `room_at` takes it
--   since                  from when. A start that no longer counts when the waiter's comes takes nothing from it
local claims = require('claims')
local lines = require('lines')
local pools = require('pools')
local ranks = require('ranks')
local request = require('request')
local timers = require('timers')

local now, NEVER = request.now, request.NEVER
local bookings = {}

local function can_be_booked(claim)
  return claim.kind == 'lock' or (claim.kind == 'rate' and claim.waits)
end

-- A booking whose pool is gone keeps nothing.
local function better_booking(key, waiter, needs)
  local booking = lines.booking(key)
  local is_better = booking and booking.rank < ranks.without_turn(waiter, needs)
  return is_better and (booking.address == needs.address or pools.gone_at(booking.address) > now) and booking
end

-- When a claim has room beside what is kept for others.
function bookings.room_at(claim, ahead)
  return claims.time_to_try(claim.key, claims.kind_of(claim).room_at(claim, ahead))
end

-- No time brings room for more than a quota holds. The booking's end wakes the line.
local function room_beside(claim, booking)
  for _, rule in ipairs(claim.rules or {}) do
    local limit = require('overrides').rule(claim.key, rule)
    if rule.cost + (booking.cost[rule.id] or 0) > (limit.burst or limit.count) then return NEVER end
  end
  return bookings.room_at(claim, booking.cost)
end

-- When the claim has room, beside what a better waiter has booked.
function bookings.ready_at(claim, waiter, needs)
  local at, booking = claims.ready_at(claim), better_booking(claim.key, waiter, needs)
  if not booking or booking.since > at then return at end
  local kept_until = booking.address == needs.address and NEVER
    or pools.kept_until(claim, booking.address, timers.WAITER .. booking.waiter)
  return math.max(at, math.min(room_beside(claim, booking), kept_until))
end

-- When all its quotas will have room. Nothing if it cannot book: a better waiter has, all has room now, or it waits for
-- what no booking brings nearer, such as a pause or an open circuit.
function bookings.time_for(waiter, needs)
  local quotas_at, is_short = now, false
  for _, claim in ipairs(needs.claims) do
    local at = claims.ready_at(claim)
    if not can_be_booked(claim) then
      if at > now and claim.waits then return nil end
    elseif at >= NEVER or claims.paused_until(claim.key) > now or better_booking(claim.key, waiter, needs) then
      return nil
    elseif at > now then
      quotas_at, is_short = claim.kind == 'rate' and math.max(quotas_at, at) or quotas_at, true
    end
  end
  return is_short and quotas_at or nil
end

function bookings.book(waiter, needs, at)
  for _, claim in ipairs(needs.claims) do
    if can_be_booked(claim) then
      -- The waiter that loses the key is looked at, and gives up its others.
      lines.wake(claim.key)
      local booking = {waiter = waiter.name, address = needs.address, rank = ranks.without_turn(waiter, needs)}
      booking.cost, booking.since = 1, at
      if claim.rules then
        booking.cost, booking.since = {}, at - require('rate').memory(claim) + 1
        for _, rule in ipairs(claim.rules) do booking.cost[rule.id] = rule.cost end
      end
      lines.set_booking(claim.key, booking)
    end
  end
end

function bookings.cancel(waiter, needs)
  for _, claim in ipairs(needs.claims) do
    local booking = lines.booking(claim.key)
    if booking and booking.waiter == waiter.name then
      lines.set_booking(claim.key, nil)
      lines.wake_line(claim.key)
    end
  end
end

return bookings
